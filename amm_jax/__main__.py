from amm_jax.cli import main

main()
