"""SmolVLM-256M-Instruct from the hub: against transformers, and through the server."""

import base64
import io

import pytest
from PIL import Image, ImageDraw

import tpu_models as tm
from tests.server.servers import command, when_ready

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawn(colour):
    image = Image.new("RGB", (600, 280), "white")
    ImageDraw.Draw(image).ellipse((200, 40, 400, 240), fill=colour)
    return image


def test_greedy_tokens_equal_transformers():
    import torch
    from transformers import (
        AutoModelForImageTextToText,
        AutoTokenizer,
        Idefics3ImageProcessorPil,
        Idefics3Processor,
    )

    size = {"longest_edge": 1024}  # Two tiles and the overview.
    parts = [{"type": "image", "image": drawn("blue")}, {"type": "text", "text": "Describe the image."}]
    messages = [{"role": "user", "content": parts}]
    llm = tm.LLM(MODEL, dtype="float32", mm_processor_kwargs={"size": size})
    (result,) = llm.chat(messages, tm.SamplingParams(temperature=0, max_tokens=24))

    images = Idefics3ImageProcessorPil.from_pretrained(MODEL, size=size)
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(MODEL), image_seq_len=64)
    text = "<|im_start|>User:<image>Describe the image.<end_of_utterance>\nAssistant:"
    inputs = processor(text=text, images=[drawn("blue")], return_tensors="pt")
    assert inputs["pixel_values"].shape[1] == 3
    reference = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=24)[0].tolist()
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected


def test_the_server_names_the_colour_of_a_drawn_shape():
    with command(MODEL, "--port", 0, "--mm-processor-kwargs", '{"do_image_splitting": false}') as process:
        server = when_ready(process)
        for colour in ("red", "green"):
            drawn(colour).save(data := io.BytesIO(), "PNG")
            url = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
            parts = [{"type": "image_url", "image_url": {"url": url}}]
            parts.append({"type": "text", "text": "What colour is the circle?"})
            reply = server.chat(model=MODEL, messages=[{"role": "user", "content": parts}], max_tokens=12)
            assert colour in reply.choices[0].message.content.lower()
