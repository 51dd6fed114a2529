"""A scale and a shift before a product or a convolution, in its weights and its bias.

`W (a x + b) + c` becomes `(W a) x + (W b + c)`. The two terms then cancel where `a x` is near `-b`,
so a shift is folded only if the rounding of `W b` stays far below the tolerance, beside `c`.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from collage.graph.operators import Trait, has, operator, record
from collage.graph.operators.normalization import scale_and_shift
from collage.graph.operators.windows import Window
from collage.graph.site import Rewrite, Site
from collage.optimizer.rewrites.rule import RacedRule

_MOST_CANCELLED = 128  # times the bias: float32 rounds such a sum by about 1e-5 of that


@dataclass(frozen=True)
class _Affine:
    """A value as `scale * source + shift`, each with a number for every channel."""

    source: str
    scale: np.ndarray
    shift: np.ndarray
    swing: np.ndarray
    """The sum of the magnitudes of all that is added on the way."""


class ScaleIntoProduct(RacedRule):
    def matches(self, node: onnx.NodeProto) -> bool:
        before = self.model.producer(node.input[0]) if self._is_layer(node) else None
        return before is not None and _step(Site(before, self.model)) is not None

    def rewrite(self, r: Rewrite) -> None:
        model, convolves = r.model, has(r.node, Trait.CONVOLUTION)
        r.require(r.dtype() == "float32" and not r.setting("transA"))
        r.require(r.setting("alpha", 1) == 1 == r.setting("beta", 1), "it has factors of its own")
        r.require(all(map(self._is_layer, model.users(r.input(0)))), "others read its input")
        # As groups, by outputs, by inputs, by taps.
        stored, groups = model.constants[r.input(1)], r.setting("group", 1)
        turned = not convolves and not r.setting("transB")
        weight = stored.T if turned else stored
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).astype(float)
        owner, bias = _bias(r)
        own = model.constants[bias].astype(float) if bias else np.zeros(1)

        def summed(terms: np.ndarray, by_channel: np.ndarray) -> np.ndarray:
            return np.einsum("goit,gi->go", terms, by_channel.reshape(groups, -1)).reshape(-1)

        def against(form: _Affine) -> str | None:
            if not form.swing.any():
                return None
            if convolves and (any(Window(r).pads) or Window(r).same):
                return "its padding is zeros, which the shift does not reach"
            cancelled = summed(np.abs(grouped), form.swing).max()
            if self.options.throughout != "fp32" or cancelled > _MOST_CANCELLED * abs(own).max():
                return "the shift is large beside its bias, so digits could cancel"
            return None

        forms = self._forms(r, 1 if convolves else len(r.shape()) - 1)
        r.require(forms, "the scale or the shift is not one number for each channel")
        if (form := next((each for each in forms[::-1] if not against(each)), None)) is None:
            raise NotImplementedError(against(forms[0]))
        scaled = (grouped * form.scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)
        r.require(1e-20 < abs(scaled).max() < 1e20, "its weights would near float32's limits")
        if form.swing.any():
            after = [1] * (stored.ndim - 2) if owner is not r.node else []
            added = summed(grouped, form.shift).reshape(-1, *after)
            model.redirect(bias, r.constant(own + added, label="bias"), owner)
        folded = np.ascontiguousarray(scaled.T if turned else scaled)
        model.redirect(r.input(1), r.constant(folded, label="weight"), r.node)
        model.redirect(r.input(0), form.source, r.node)

    def _is_layer(self, node: onnx.NodeProto) -> bool:
        if not (has(node, Trait.PRODUCT) and record(node).weights) or has(node, Trait.TRANSPOSED):
            return False
        weight = self.model.constants.get(node.input[1], np.zeros(0))
        return weight.size > 0 and (weight.ndim == 2 or has(node, Trait.CONVOLUTION))

    def _forms(self, r: Site, axis: int) -> list[_Affine]:
        """The input in terms of each earlier value that it is a scale and a shift of."""
        shape, forms = r.shape(), []
        by_channel = (shape[axis], *[1] * (len(shape) - axis - 1))
        form = _Affine(r.input(0), np.ones(shape[axis]), *np.zeros((2, shape[axis])))
        while (node := r.model.producer(form.source)) and (step := _step(Site(node, r.model))):
            source, *terms = step
            fits = all(
                term.size == 1 or term.shape[-len(by_channel) :] == by_channel for term in terms
            )
            fits = fits and all(term.size in (1, shape[axis]) for term in terms)
            if not fits or r.shape(source) != shape or r.model.is_fixed(form.source):
                break
            scale, shift = (form.scale * term.reshape(-1) for term in terms)
            forms.append(
                form := _Affine(source, scale, form.shift + shift, form.swing + abs(shift))
            )
            if len(r.model.users(source)) > 1:
                break
        return forms


def _step(site: Site) -> tuple[str, np.ndarray, np.ndarray] | None:
    """What a node scales and then shifts, and by which finite constants."""
    kind, one, zero = operator(site.node), np.ones(()), np.zeros(())
    if kind == "BatchNormalization" and (terms := scale_and_shift(site)):
        at, trailing = 0, [1] * (len(site.model.spec(site.input(0)).shape or ()) - 2)
        scale, shift = (term.reshape(-1, *trailing) for term in terms)
    elif kind in ("Add", "Div", "Mul", "Sub"):
        at = int(site.constant_at(1) is None)
        if (constant := site.constant_at(1 - at)) is None or (kind == "Div" and at):
            return None
        with np.errstate(divide="ignore"):
            c = constant.astype(float)
            by_kind = {"Add": (one, c), "Mul": (c, zero), "Div": (1 / c, zero)}
        scale, shift = by_kind.get(kind) or ((-one, c) if at else (one, -c))
    else:
        return None
    return (site.input(at), scale, shift) if np.isfinite(scale + shift).all() else None


def _bias(site: Site) -> tuple[onnx.NodeProto, str]:
    """The node that adds a constant to the product, and that constant, if there is one."""
    owner, names, result = site.node, site.node.input[2:], site.node.output[0]
    if not site.input(2) and not site.model.is_fixed(result):
        if list(map(operator, users := site.model.users(result))) == ["Add"]:
            owner, names = users[0], users[0].input
    return owner, next((name for name in names if name in site.model.constants), "")
