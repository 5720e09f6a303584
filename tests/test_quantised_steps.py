"""The steps of quantised layers, as JAX runs them where no kernel does."""

import pytest
from harness import layer
from quantised import EPILOGUES, FP8, check_quantised, quantised

FORWARD = layer((2, 9, 8, 12), 3, 10, padding=1, stride=(2, 1))


@pytest.mark.parametrize("dtype", ["int8", *FP8])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_each_epilogue_in_xla(epilogue, dtype):
    check_quantised(quantised(FORWARD, dtype, **EPILOGUES[epilogue]), "xla", apart=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("result", ["int32", "float32"])
@pytest.mark.parametrize("quantum", [None, "batch", "image"])
def test_padding_and_the_gaps_of_a_stride_stay_zero_with_a_zero_point(quantum, result, transposed):
    steps = {"input_zero_point": True, "input_quantum": quantum, "lhs": quantum and "float32"}
    check_quantised(quantised(FORWARD, "int8", result, transposed, **steps), "xla", apart=True)


@pytest.mark.parametrize("per", ["batch", "image"])
def test_the_peak_is_of_the_rounded_output(per):
    call = quantised(FORWARD, "int8", "bfloat16", scale="batch", peak=per)
    check_quantised(call, "xla", apart=True)
