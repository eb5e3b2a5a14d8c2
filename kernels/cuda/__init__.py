"""CUDA C++ that ships as source: its compiler, its cache and its loader."""
