"""Whether a real model thinks and calls a tool by itself: `python benchmarks/tool_use.py`.

It asks the server on the Responses route, streamed.
"""

import argparse
import json
import sys

import openai
from load import started

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "name": "get_weather", "description": "Today's weather.", "parameters": CITY}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--quantization", default="int8-w8a8:g32")
    arguments = parser.parse_args()
    flags = ["--quantization", arguments.quantization, "--max-model-len", 2048, "--no-warmup"]
    with started(sys.executable, "-m", "tpu_models", "serve", arguments.model, *flags) as server:
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", http_client=direct
        )
        asked = {"model": arguments.model, "tools": [TOOL], "temperature": 0, "max_output_tokens": 600}
        with client.responses.stream(input="What is the weather in Oslo?", **asked) as stream:
            first = stream.get_final_response()
        print(json.dumps([item.to_dict() for item in first.output], indent=2))
        thinking, *_, call = first.output
        assert thinking.type == "reasoning" and call.type == "function_call"
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})


if __name__ == "__main__":
    main()
