"""Tells when a stock Mooncake class no longer has a method that an adapter overrides."""

import inspect


def assert_overrides(ours, *names):
    for name in names:
        stock = inspect.signature(getattr(ours.__base__, name)).parameters
        stock = [parameter for parameter in stock.values() if parameter.kind != parameter.VAR_KEYWORD]
        positional = [None for parameter in stock if parameter.kind != parameter.KEYWORD_ONLY]
        keywords = {parameter.name: None for parameter in stock if parameter.kind == parameter.KEYWORD_ONLY}
        inspect.signature(vars(ours)[name]).bind(*positional, **keywords)
