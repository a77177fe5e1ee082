"""Portable definitions of primitives, whose kernels have the same names in `rlcore_kernels`.

These words have one meaning in the definitions and in the kernels:

peak, mass
    Of a row of logits: its maximum, and the sum of ``exp(logit - peak)``. So the row's log-sum-exp
    is ``peak + log(mass)``.
cotangent
    The gradient of the final loss with respect to a result. That of `x` is often named `d_x`.
slope
    The derivative of an output entry with respect to its own input entry.
flow
    Of an arc in a transducer's lattice: the posterior probability that an alignment takes it.
word
    32 random bits, of which Threefry gives two for each key and counter.
"""
