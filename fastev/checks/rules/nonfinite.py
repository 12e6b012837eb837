from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

from fastev.checks.base import FORWARD, GRADIENTS, Check, listed, named
from fastev.checks.findings import Finding
from fastev.checks.step_record import Call, StepRecord

INPUT = "input"
_FORERUNNERS = "large_updates", "exploding"


class Nonfinite(Check):
    """NaN or infinite values do harm.

    It is found when a gradient, a weight or a buffer is NaN or infinite, or NaN reaches the end of
    a pass. The origin is the input, a layer's output, a weight, a buffer, or else the gradient
    nearest the loss. An infinity that does no harm, such as a mask, is no finding, and neither is
    an overflow under a loss scale above 1.

    Cure: Go to the place that it names. In the input, check that batch. In a block, look for an
    overflow, a division by 0, or a softmax over a row that is all masked. In a gradient alone, look
    at the loss, and at roots, norms and `where`.

    False alarms: A loop that skips or repairs bad gradients, but still calls `optimizer.step()`.

    Bad:
        train(mlp(), targets=lambda step, y: y.sqrt())

    Good:
        train(mlp(), targets=lambda step, y: y.abs().sqrt())
    """

    kind = "nonfinite"
    needs: ClassVar = FORWARD | GRADIENTS | {"parameters": "the model has no parameters"}
    needs_all = sampled = False
    distinct = sudden = fatal = True

    def __init__(self) -> None:
        super().__init__()
        self._harmless: set[str] = set()  # What was not finite in a step that came to no harm.
        self._finite: set[str] = set()  # The weights and buffers that have been seen finite.
        self._excused: set[str] = set()
        self._overflow: StepRecord | None = (
            None  # The first of the steps that a scaler is skipping.
        )

    def see(self, record: StepRecord) -> Finding | None:
        finding = self._in_evaluation(record) if record.evaluation else self._in_training(record)
        causes = [one for one in self.lasting.values() if one.kind in _FORERUNNERS]
        if not (finding and causes):
            return finding
        seen, cause = finding.message.partition(". ")[0], causes[-1]
        why = f"It follows from the {cause.kind} finding of step {cause.step}, most likely."
        return dataclasses.replace(finding, message=f"{seen}. {why}")

    def _in_evaluation(self, record: StepRecord) -> Finding | None:
        if self.halts or self.kind in self.lasting or not math.isnan(record.calls[-1].norm):
            return None
        finding = self._origin(record, [], [])
        return dataclasses.replace(finding, message=f"in evaluation, {finding.message}")

    def _in_training(self, record: StepRecord) -> Finding | None:
        weights, buffers = self._broken(record.weights), self._broken(record.buffers)
        odd = [call for call in record.calls if not math.isfinite(call.norm)]
        graded = math.isfinite(record.norm)
        if buffers and graded and not odd:  # One that starts as NaN stands for "no value yet".
            self._excused.update(set(buffers) - self._finite - record.running)
            buffers = self._broken(record.buffers)
        # A NaN that no gradient shows counts if it reaches the end of a pass, where the loss is.
        last = record.calls[-1].layer if odd else None
        escaped = any(math.isnan(call.norm) and call.layer == last for call in odd)
        if not (weights or buffers or escaped) and (graded or record.scale > 1):
            self.halts, self._overflow = False, None if graded else self._overflow or record
            if graded:
                self._harmless.update([call.layer for call in odd])
                if not all(map(math.isfinite, record.inputs)):
                    self._harmless.add(INPUT)
            return self._in_update(record)
        was_broken, self.halts = self.halts, escaped or not graded
        if not self.halts:  # Training goes on in spite of them.
            self._excused.update(weights, buffers)
        if was_broken:
            return None
        if self._overflow and not (weights or buffers or escaped):
            record = self._overflow  # The scale has come down to 1, so it was never the cause.
        return self._origin(record, weights, buffers)

    def _in_update(self, record: StepRecord) -> Finding | None:
        if not (record.grads and (weights := self._broken(record.updated))):
            return None
        self.halts = True
        self._excused.update(weights)
        return self.finding(
            record.step,
            weights,
            f"{_what(record.updated[weights[0]])} was in {listed(weights)} after this step's "
            "update, though the gradients were finite. Look at the optimizer: an eps that rounds "
            "to 0, its learning rate, or its state.",
        )

    def _broken(self, norms: Mapping[str, float]) -> list[str]:
        """An infinity that was always there is a mask or a bound."""
        if sum(norms.values()) < math.inf:
            self._finite.update(norms)
            return []
        broken = []
        for name, norm in norms.items():
            if norm < math.inf:
                self._finite.add(name)
            elif (math.isnan(norm) or name in self._finite) and name not in self._excused:
                broken.append(name)
        return broken

    def _origin(self, record: StepRecord, weights: list[str], buffers: list[str]) -> Finding:
        first = self._first_call(record)
        if weights:
            return self.finding(
                record.step,
                weights,
                f"{_what(record.weights[weights[0]])} was in {listed(weights)} when this "
                "step began. Look at what last wrote there: "
                f"{'the optimizer, ' * (not record.updated)}a checkpoint or your own code.",
            )
        if buffers := [name for name in buffers if not (first and name in record.running)]:
            return self.finding(
                record.step,
                buffers,
                f"{_what(record.buffers[buffers[0]])} first appeared in the buffer "
                f"{listed(buffers)}. Whatever reads it, such as evaluation, will be wrong. One "
                "batch with huge values is enough to ruin a running statistic.",
            )
        if first is None:
            return self._in_backward(record)
        inputs = [norm for norm in record.inputs if not math.isfinite(norm)]
        spread = first.input_norm is None or not math.isfinite(first.input_norm)
        if inputs and INPUT not in self._harmless and (spread or any(map(math.isnan, inputs))):
            return self.finding(
                record.step,
                [INPUT, first.layer],
                f"{_what(sum(inputs))} was in the model's input, and reached the output of "
                f"{_named(record, first)}. Check this batch, and any division or logarithm that "
                "prepares it.",
            )
        return self._in_forward(record, first)

    def _first_call(self, record: StepRecord) -> Call | None:
        """The start of the unbroken chain that leads to the first NaN or else to the end."""
        start = None
        for call in record.calls:
            if math.isfinite(call.norm) or (call.norm == math.inf and call.layer in self._harmless):
                start = None if math.isfinite(call.norm) else start
            elif math.isnan(call.norm):
                return start or call
            else:
                start = start or call
        fresh = (c for c in record.calls if c.norm == math.inf and c.layer not in self._harmless)
        return start or next(fresh, None)

    def _in_forward(self, record: StepRecord, call: Call) -> Finding:
        if call.input_norm is None or math.isfinite(call.input_norm):
            unseen = "" if record.whole else " Its layers were not checked."
            checked = "" if call.input_norm is None else ", whose input was finite"
            return self.finding(
                record.step,
                [call.layer],
                f"{_what(call.norm)} first appeared in the output of "
                f"{_named(record, call)}{checked}. Look there for an overflow, a division by 0, "
                "the log or root of a number that is not positive, or a softmax over a row that "
                f"is all masked.{unseen}",
            )
        at = next(at for at, one in enumerate(record.calls) if one is call)
        parent = call.layer.rpartition(".")[0]
        after = (
            f", though the output of {named(record.calls[at - 1].layer)} was finite" if at else ""
        )
        return self.finding(
            record.step,
            [call.layer, *[parent] * bool(parent)],
            f"{_what(call.input_norm)} first appeared in the input of {named(call.layer)}"
            f"{after}. Look at the code that computes that input"
            + ("." if at else ", and at this batch."),
        )

    def _in_backward(self, record: StepRecord) -> Finding:
        order = {call.layer: at for at, call in enumerate(record.calls)}
        broken = [
            name for name in record.parameters if not math.isfinite(record.grads.get(name, 0))
        ]
        broken.sort(key=lambda name: order.get(record.parameters[name].layer, -1))
        nearest = broken[-1] if broken else max(record.grads, key=record.grads.__getitem__)
        module = record.parameters[nearest].module
        if not record.calls:
            advice = "The forward pass was not checked, so it may have begun there."
        else:
            seen = "The forward pass" if record.whole else "The model's output"
            if record.loss is None:
                advice = f"{seen} was finite, so look between that layer and the loss."
            elif math.isfinite(record.loss):
                advice = (
                    f"{seen} was finite, and so was the loss. Look between that layer and the loss "
                    "for a root, norm or `where` whose derivative is not finite."
                )
            else:
                advice = f"{seen} was finite but the loss was not, so look at it and its targets."
        return self.finding(
            record.step,
            [module, nearest],
            f"{_what(record.grads[nearest])} first appeared in {len(broken)} of "
            f"{len(record.grads)} gradients, nearest the loss in {nearest}. {advice}",
            broken=len(broken),
            gradients=len(record.grads),
        )


def _named(record: StepRecord, call: Call) -> str:
    """The model's own call goes by the name "output", unless one of its layers does."""
    layers = {info.layer for info in record.parameters.values()}
    is_model = call.layer.strip("()") == "output" and call.layer not in layers
    return "the model" if is_model else named(call.layer)


def _what(norm: float) -> str:
    return "NaN" if math.isnan(norm) else "Infinity"
