from recsys_spark.cli.main import run_job

if __name__ == "__main__":
    run_job(__file__)
