"""Refuses an option that takes one value and is given two. The parser would keep the last."""

from typing import Any

from typer.core import TyperCommand, TyperOption

from trt_fuse.errors import InputError


class Command(TyperCommand):
    """The class of every command that has options."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [p for p in self.params if isinstance(p, TyperOption)]
        single = [option for option in options if not option.multiple and not option.is_flag]
        try:
            for option in single:
                option.multiple = True  # for one trial parse, which then keeps every value
            given = self.make_parser(ctx).parse_args(list(args))[0]
        finally:
            for option in single:
                option.multiple = False
        for option in single:
            values = given.get(str(option.name))
            if isinstance(values, list) and len(distinct := list(dict.fromkeys(values))) > 1:
                raise InputError(
                    f"{option.opts[0]} takes one value, but is given "
                    f"{' and '.join(map(repr, distinct))}. Keep one."
                )
        return super().parse_args(ctx, args)
