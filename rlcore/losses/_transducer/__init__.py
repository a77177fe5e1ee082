"""Transducer losses and alignment, which `rlcore.losses` offers."""
