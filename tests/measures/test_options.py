from sharpscape.measures.hessian.config import HessianConfig


def test_flag_treats_none_as_false():
    assert HessianConfig(trace=None).trace is False
