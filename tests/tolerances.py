"""The tests' own tolerances. None comes from the package, so loosening that loosens no test."""

#: Relative and absolute, by the dtype of a result.
TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
#: Finite differences of a float64 oracle against float32 autodiff.
DERIVATIVE_TOLERANCE = 2e-4
#: Draws are seeded, so this is the chance that a right sampler fails after its stream changes.
SIGNIFICANCE = 1e-4
