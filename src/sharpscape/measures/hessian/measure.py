"""The [hessian] section of a study file."""

from sharpscape.measures.base import Column, Measure, MeasureContext, omit_none
from sharpscape.measures.costs import HESSIAN_PRODUCT_COST, get_sample_size
from sharpscape.measures.hessian.api import DENSITY_PROBE_COUNT, hessian
from sharpscape.measures.hessian.config import DENSITY_STEP_COUNT, HessianConfig
from sharpscape.measures.hessian.trace import MIN_PROBE_COUNT
from sharpscape.storage.serialization import Record

# Lanczos products over the sample, at the default tolerance. Empirical.
_FIRST_EIGENVALUE_PRODUCT_COUNT = 12
_FURTHER_EIGENVALUE_PRODUCT_COUNT = 8
# Products of single examples that the trace needs at the default tolerance. Empirical.
_TRACE_PRODUCT_COUNT = 4096


class HessianMeasure(HessianConfig, Measure):
    name = "hessian"

    def compute(self, context: MeasureContext) -> Record:
        examples = context.splits[self.on].examples
        result = hessian(
            context.model, examples, out=context.state_path, **self.get_options(), **context.get_keywords()
        )
        return result.to_dict()

    def get_identity(self) -> Record:
        identity = {"seed": self.seed, "top": self.top, "trace": self.trace, "examples": self.examples}
        # Release 0.1.0 has none of these keys.
        optional = {
            "density": self.density,
            "tolerance": self.tolerance,
            "trace_tolerance": self.trace_tolerance,
        }
        return omit_none(identity | self.omit_unset(optional)) | self.get_selection_identity()

    def get_columns(self, record: Record) -> list[Column]:
        columns = [
            Column(f"hessian_eigenvalue_{rank}", f"Hessian eigenvalue {rank}", eigenvalue)
            for rank, eigenvalue in enumerate(record["eigenvalues"], 1)
        ]
        if self.trace:
            columns.append(Column("hessian_trace", "Hessian trace", record["trace"], record["trace_stderr"]))
        return columns

    def estimate_cost(self, example_count: int) -> float:
        sample_size = get_sample_size(self.examples, example_count)
        pass_count = _FIRST_EIGENVALUE_PRODUCT_COUNT + (self.top - 1) * _FURTHER_EIGENVALUE_PRODUCT_COUNT
        if self.density:
            pass_count += DENSITY_PROBE_COUNT * DENSITY_STEP_COUNT
        product_count = pass_count * sample_size
        if self.trace:
            product_count += max(_TRACE_PRODUCT_COUNT, MIN_PROBE_COUNT * sample_size)
        return product_count * HESSIAN_PRODUCT_COST
