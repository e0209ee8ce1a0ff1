from hf_gptq_qat.cli.main import main

main()
