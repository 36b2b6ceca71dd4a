from norm_checks import NormChecks


class TestTriton(NormChecks):
    pass
