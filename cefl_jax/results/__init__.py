"""Operations on a result directory: writing it, relocating its crops and deleting people.

Its tables are read through `cefl_jax.data.result_directory`, since it is also a source of images.
"""
