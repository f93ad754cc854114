"""Group norm with its input bias, residual and activation. Instance norm is group norm with one channel a group."""
