"""Two CPU devices, without which rlax's tests skip their `pmap` variants."""

import jax

jax.config.update("jax_num_cpu_devices", 2)
