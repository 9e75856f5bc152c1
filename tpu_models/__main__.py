from tpu_models.cli import main

main()
