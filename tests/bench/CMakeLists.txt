# Benchmarks of single parts. They print figures, and are not tests.
