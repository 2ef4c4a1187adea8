"""What `cefl_jax` and `topo_gait` share: errors, files, tables, pages and logging."""
