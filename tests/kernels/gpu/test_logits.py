from logit_checks import LogitChecks


class TestTriton(LogitChecks):
    pass
