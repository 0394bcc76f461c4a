"""What the method sees of a model."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

type Source = Literal["inputs", "heads", "output"]


class Activations(NamedTuple):
    """One site in one pass, each [rows, tokens, width]. At a site without a projection, `heads` is `output`."""

    inputs: Tensor  # x: what the site is given
    heads: Tensor  # u: what enters its output projection
    output: Tensor  # h: what it returns

    def at(self, index: Any) -> Activations:
        output = self.output[index]
        return Activations(self.inputs[index], self.heads[index] if self.projected else output, output)

    @property
    def projected(self) -> bool:
        return self.heads is not self.output


type Tap = Callable[[Activations], Tensor]  # given a site's activations, the output to go on with


def on_rows(tap: Tap, rows: slice, seen: Activations) -> Tensor:
    """The other rows keep their bits."""
    return seen.output.slice_scatter(tap(seen.at(rows)), 0, rows.start, rows.stop)
