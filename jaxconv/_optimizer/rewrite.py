"""The order of the work on one graph, and the walk that applies the rules."""

from collections.abc import Iterator, Sequence

from jaxconv._core.fusion import Prologue
from jaxconv._optimizer import activations, calls, indices, norms, quantisation, rules
from jaxconv._optimizer.calls import Call, Draft
from jaxconv._optimizer.graph import Graph, Node, Value
from jaxconv._optimizer.layout import ELEMENTWISE, Layout


def rewrite(graph: Graph) -> list[Value]:
    """Fuses what it can. Returns the calls' weights, scales and shifts."""
    found = {node: one for node in graph.nodes if (one := calls.find(node))}
    if not found:
        return []
    quantisation.recognise_zero_points(graph, found)
    activations.recognise(graph)
    indices.recognise(graph, [node.inputs[0] for node in found])
    fused = _channels_last(graph, found, Layout(graph, cuts_axes=not graph.has_explicit_axes))
    # An epilogue costs nothing, so it has the first claim. A norm's second half can be a prologue
    # only once its sums no longer need it.
    for call in fused:
        _take_longest(call, _epilogues(call.draft))
    for call in fused:
        if call.draft.layer.is_quantised:
            quantisation.absorb_peak(call)
        else:
            norms.absorb_statistics(call)
    for call in fused:
        if call.draft.layer.is_quantised:
            _take_longest(call, _quantising(call.draft))
        else:
            _take_longest(call, _prologues(call.draft, call.node))
    notes = [_what_stays_outside(call) for call in fused]
    return [value for call, note in zip(fused, notes, strict=True) for value in call.finish(note)]


def _channels_last(graph: Graph, found: dict[Node, calls.Found], layout: Layout) -> list[Call]:
    nodes, fused = list(graph.in_order()), []
    for node in reversed(nodes):
        if node in found:
            layout.want(node.inputs[0], found[node].views[0])
        else:
            layout.pass_wishes_back(node)
    for node in nodes:
        if node in found:
            fused.append(calls.add(graph, layout, node, found[node]))
        else:
            layout.move(node)
    graph.drop_unused()
    return fused


def _first_outcome(table: Sequence[rules.Rule], draft: Draft, node: Node) -> rules.Outcome:
    outcomes = [outcome for rule in table if (outcome := rule(draft, node))]
    return next((one for one in outcomes if isinstance(one, Draft)), next(iter(outcomes), None))


def _epilogues(draft: rules.Outcome) -> Iterator[Draft]:
    """Ever longer ones. A value with a second user must be stored, so it ends them."""
    while isinstance(draft, Draft):
        yield draft
        users = draft.results["result"].users
        if requantised := rules.absorb_requantising(draft):
            draft = requantised
        elif len(users) == 1:
            draft = _first_outcome(rules.after(draft), draft, users[0])
        else:
            draft = rules.absorb_rms_norm(draft)


def _prologues(draft: rules.Outcome, reader: Node) -> Iterator[Draft]:
    """Ever longer ones. If others use what the multiplication sees, the call keeps it for them."""
    is_shared = False
    while isinstance(draft, Draft):
        yield draft
        x = draft.operands["lhs"]
        if not (source := x.producer):
            return
        is_shared |= x.users != [reader]
        outcome = _first_outcome((rules.absorb_input_cast, *rules.BOUNDARY), draft, source)
        is_start = not draft.layer.fusion.prologue and x.dtype == draft.layer.lhs_dtype
        if is_shared and source.op == "convert_element_type" and _narrows_a_step(source):
            outcome = None
        if not isinstance(outcome, Draft):
            if is_shared and is_start:
                draft = draft.giving(kept_input=x).with_steps(prologue=Prologue(keeps=True))
                is_shared = False
            table = () if is_shared else (rules.absorb_input_cast, *rules.PROLOGUE)
            outcome = _first_outcome(table, draft, source)
        draft, reader = outcome, source


def _quantising(draft: Draft) -> Iterator[Draft]:
    """The one step that an 8-bit layer has on its input."""
    source = draft.operands["lhs"].producer
    if source and isinstance(longer := rules.absorb_quantising(draft, source), Draft):
        yield longer


def _narrows_a_step(cast: Node) -> bool:
    return cast.inputs[0].op not in ("resize", "concatenate") and cast.output.dtype.itemsize < 4


def _take_longest(call: Call, drafts: Iterator[Draft]) -> None:
    for draft in reversed(list(drafts)):
        front = draft.layer.fusion.prologue
        is_idle = front is not None and not (front.affine or front.activation)
        if draft is call.draft or (draft.is_whole and not is_idle and call.become(draft)):
            return


def _what_stays_outside(call: Call) -> str:
    """The neighbours that are of the kind that a call might take in, with the reason for each."""
    draft, notes = call.draft, []
    if (source := draft.operands["lhs"].producer) and source.op in (*ELEMENTWISE, "resize"):
        table = (
            (rules.absorb_quantising,)
            if draft.layer.is_quantised
            else (*rules.BOUNDARY, *rules.PROLOGUE)
        )
        outcome = _first_outcome(table, draft, source)
        notes.append(f"{_name(source)} before it, because {_reason(outcome, source.output)}")
    y = draft.results["result"]
    while len(y.users) == 1 and isinstance(cast := rules.absorb_cast(draft, y.users[0]), Draft):
        draft, y = cast, cast.results["result"]
    for use in [use for use in y.users if use.op in ELEMENTWISE][:1]:
        outcome = _first_outcome(rules.after(draft), draft, use)
        if isinstance(outcome, Draft) and draft.layer.fusion.statistics:
            outcome = "the call's statistics are of what comes before"
        notes.append(f"{_name(use)} after it, because {_reason(outcome, y)}")
    return "; ".join(f"outside: {note}" for note in notes)


def _name(node: Node) -> str:
    return {"activation": node.params.get("name"), "resize": "padding or upsampling"}.get(
        node.op
    ) or node.op


def _reason(outcome: rules.Outcome, between: Value) -> str:
    if not isinstance(outcome, Draft):
        return outcome or "no kernel has it"
    if len(between.users) > 1:
        return "what lies between has a second user"
    return "the call would have to change its type, or wait for its own result"
