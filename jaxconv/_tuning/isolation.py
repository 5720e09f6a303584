"""Runs measurements in a child process, which is replaced when a kernel crashes or hangs.

A fault on a GPU ruins its process for good. The child therefore announces each risky `step`; its
successor is told which steps were fatal, and fails them without trying.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax.numpy as jnp

from jaxconv._system.devices import on_gpu

# Given the keys that are done already, yields (key, value) for the rest. Must be picklable.
Work = Callable[[Collection[str]], Iterator[tuple[str, Any]]]

_parent: Connection | None = None
_fatal_steps: dict[str, str] = {}


class StepError(RuntimeError):
    """A step raised, crashed or hung."""


def describe(error: BaseException) -> str:
    return " ".join(str(error).split())[:600] or type(error).__name__


@contextlib.contextmanager
def step(name: str, gpu_seconds: float = 20) -> Iterator[None]:
    """Turns every failure of the block into a StepError. The block must wait for the device."""
    if name in _fatal_steps:
        raise StepError(_fatal_steps[name])
    _send("enter", name, gpu_seconds if on_gpu() else None)
    try:
        yield
    except Exception as error:
        if _parent:
            _send("error", describe(error), None)
            exit_if_device_is_lost()
        raise StepError(describe(error)) from error
    finally:
        _send("enter", None, None)


def _send(*message: Any) -> None:
    if _parent:
        _parent.send(message)


def exit_if_device_is_lost() -> None:
    try:
        float(jnp.ones(()) + 1)
    except Exception:
        os._exit(1)


def _child(parent: Connection, work: Work, done: set[str], fatal_steps: dict[str, str]) -> None:
    global _parent, _fatal_steps
    _parent, _fatal_steps = parent, fatal_steps
    try:
        for key, value in work(done):
            _send("result", key, value)
        _send("end", None, None)
    except ValueError as error:
        _send("end", error, None)
    except KeyboardInterrupt:
        pass


def isolated(work: Work) -> Iterator[tuple[str, Any]]:
    """Yields what `work` yields, and raises its ValueError. The caller should leave the GPU be."""
    spawn = multiprocessing.get_context("spawn")
    done: set[str] = set()
    fatal_steps: dict[str, str] = {}
    while True:
        receiver, sender = spawn.Pipe(duplex=False)
        child = spawn.Process(target=_child, args=(sender, work, done, fatal_steps), daemon=True)
        child.start()
        sender.close()
        current, limit, cause = None, None, None
        try:
            while receiver.poll(limit):
                match receiver.recv():
                    case ("enter", current, limit):
                        cause = None
                    case ("error", cause, _):
                        pass
                    case ("result", key, value):
                        done.add(key)
                        yield key, value
                    case ("end", error, _):
                        child.join(10)
                        if error:
                            raise error
                        return
            cause = f"no answer within {limit} s"
        except EOFError:
            child.join(10)
            cause = cause or f"the process ended with code {child.exitcode}"
        finally:
            child.kill()
            child.join()
            receiver.close()
        if current is None:
            raise StepError(cause)
        fatal_steps[current] = cause
