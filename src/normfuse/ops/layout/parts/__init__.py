"""The parts of one product's result, such as queries, keys and values."""
