"""The first step with NaN or infinities that do harm, and where they come from."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fastev.checks.findings import Finding
from fastev.checks.pulse import Call, Pulse
from fastev.checks.rules.rule import Rule, listed, named

INPUT = "input"


class Nonfinite(Rule):
    kind = "nonfinite"

    def __init__(self) -> None:
        super().__init__()
        self._harmless: set[str] = set()  # What was not finite in a step that came to no harm.
        self._finite: set[str] = set()  # The weights and buffers that have been seen finite.
        self._excused: set[str] = set()
        self._overflow: Pulse | None = None  # The first of the steps that a scaler is skipping.
        self.is_broken = False

    def see(self, pulse: Pulse) -> Finding | None:
        weights, buffers = self._spoilt(pulse.weights), self._spoilt(pulse.buffers)
        odd = [call for call in pulse.calls if not math.isfinite(call.norm)]
        graded = math.isfinite(pulse.norm)
        if buffers and graded and not odd:  # One that starts as NaN stands for "no value yet".
            self._excused.update(set(buffers) - self._finite - pulse.running)
            buffers = self._spoilt(pulse.buffers)
        # A NaN that no gradient shows counts if it reaches the end of a pass, where the loss is.
        last = pulse.calls[-1].layer if odd else None
        escaped = any(math.isnan(call.norm) and call.layer == last for call in odd)
        if not (weights or buffers or escaped) and (graded or pulse.scale > 1):
            self.is_broken, self._overflow = False, None if graded else self._overflow or pulse
            if graded:
                self._harmless.update([call.layer for call in odd])
                if not all(map(math.isfinite, pulse.inputs)):
                    self._harmless.add(INPUT)
            return None
        was_broken, self.is_broken = self.is_broken, escaped or not graded
        if not self.is_broken:  # Training goes on in spite of them.
            self._excused.update(weights, buffers)
        if was_broken:
            return None
        if self._overflow and not (weights or buffers or escaped):
            pulse = self._overflow  # The scale has come down to 1, so it was never the cause.
        return self._origin(pulse, weights, buffers)

    def _spoilt(self, norms: Mapping[str, float]) -> list[str]:
        """An infinity that was always there is a mask or a bound."""
        spoilt = []
        for name, norm in norms.items():
            if norm < math.inf:
                self._finite.add(name)
            elif (math.isnan(norm) or name in self._finite) and name not in self._excused:
                spoilt.append(name)
        return spoilt

    def _origin(self, pulse: Pulse, weights: list[str], buffers: list[str]) -> Finding:
        first = self._first_call(pulse)
        if weights:
            return self.finding(
                pulse.step,
                weights,
                f"{_what(pulse.weights[weights[0]])} was in {listed(weights)} when this step "
                "began. Look at what last wrote there: the optimizer (an eps that rounds to 0, or "
                "too high a learning rate), a checkpoint, or your own code.",
            )
        if buffers := [name for name in buffers if not (first and name in pulse.running)]:
            return self.finding(
                pulse.step,
                buffers,
                f"{_what(pulse.buffers[buffers[0]])} first appeared in the buffer {listed(buffers)}"
                ". Whatever reads it, such as evaluation, will be wrong. One batch with huge "
                "values is enough to spoil a running statistic.",
            )
        if first is None:
            return self._in_backward(pulse)
        inputs = [norm for norm in pulse.inputs if not math.isfinite(norm)]
        spread = first.given is None or not math.isfinite(first.given)
        if inputs and INPUT not in self._harmless and (spread or any(map(math.isnan, inputs))):
            return self.finding(
                pulse.step,
                [INPUT, first.layer],
                f"{_what(sum(inputs))} was in the model's input, and reached the output of "
                f"{_named(pulse, first)}. Check this batch, and any division or logarithm that "
                "prepares it.",
            )
        return self._in_forward(pulse, first)

    def _first_call(self, pulse: Pulse) -> Call | None:
        """The start of the unbroken chain that leads to the first NaN or else to the end."""
        start = None
        for call in pulse.calls:
            if math.isfinite(call.norm) or (call.norm == math.inf and call.layer in self._harmless):
                start = None if math.isfinite(call.norm) else start
            elif math.isnan(call.norm):
                return start or call
            else:
                start = start or call
        fresh = (c for c in pulse.calls if c.norm == math.inf and c.layer not in self._harmless)
        return start or next(fresh, None)

    def _in_forward(self, pulse: Pulse, call: Call) -> Finding:
        if call.given is None or math.isfinite(call.given):
            checked = "" if call.given is None else ", whose input was finite"
            return self.finding(
                pulse.step,
                [call.layer],
                f"{_what(call.norm)} first appeared in the output of "
                f"{_named(pulse, call)}{checked}. Look there for an overflow, a division by 0, the "
                "log or root of a number that is not positive, or a softmax over a row that is "
                "all masked.",
            )
        at = next(at for at, one in enumerate(pulse.calls) if one is call)
        parent = call.layer.rpartition(".")[0]
        after = (
            f", though the output of {named(pulse.calls[at - 1].layer)} was finite" if at else ""
        )
        return self.finding(
            pulse.step,
            [call.layer, *[parent] * bool(parent)],
            f"{_what(call.given)} first appeared in the input of {named(call.layer)}{after}. Look "
            "at the "
            "code that computes that input" + ("." if at else ", and at this batch."),
        )

    def _in_backward(self, pulse: Pulse) -> Finding:
        order = {call.layer: at for at, call in enumerate(pulse.calls)}
        broken = [name for name in pulse.parts if not math.isfinite(pulse.grads.get(name, 0))]
        broken.sort(key=lambda name: order.get(pulse.parts[name].layer, -1))
        nearest = broken[-1] if broken else max(pulse.grads, key=pulse.grads.__getitem__)
        module = pulse.parts[nearest].module
        forward = "The forward pass was finite" if pulse.calls and pulse.whole else ""
        return self.finding(
            pulse.step,
            [module, nearest],
            f"{_what(pulse.grads[nearest])} first appeared in {len(broken)} of {len(pulse.grads)} "
            f"gradients, nearest the loss in {nearest}. "
            + (
                f"{forward}, so look between that layer and the loss: at the loss and its targets, "
                "or for a root, norm or `where` whose derivative is not finite."
                if forward
                else "The forward pass was not checked, so it may have begun there."
            ),
        )


def _named(pulse: Pulse, call: Call) -> str:
    """The model's own call goes by the name "output", unless one of its layers does."""
    layers = {part.layer for part in pulse.parts.values()}
    is_model = call.layer.strip("()") == "output" and call.layer not in layers
    return "the model" if is_model else named(call.layer)


def _what(norm: float) -> str:
    return "NaN" if math.isnan(norm) else "Infinity"
