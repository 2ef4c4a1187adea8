from cefl_jax.cli import main

main()
