import spillway


def square(task: spillway.Task) -> dict[str, int]:
    return {"square": task["value"] ** 2}


pipeline = spillway.Pipeline()
numbers = pipeline.add("numbers", range(1000))
pipeline.add("squares", square, from_=numbers)
print(sum(result["square"] for result in pipeline.results(nodes=2)))
