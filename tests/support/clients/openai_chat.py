"""Helpers that call the chat completions endpoint through the OpenAI SDK."""

import openai

MESSAGES = [{"role": "user", "content": "Who directed Sint?"}]


def create_openai_client(server_url):
    return openai.OpenAI(base_url=f"{server_url}/v1", api_key="none", max_retries=0)


def send_chat_request(openai_client, messages=MESSAGES, threshold=0, **options):
    """Request a completion of at most 24 tokens, which is answered at any score unless `threshold` is set."""
    options = {"max_completion_tokens": 24} | options
    return openai_client.chat.completions.create(
        model="gpt-4o", messages=messages, extra_body={"threshold": threshold}, **options
    )


def get_content(response):
    return response.choices[0].message.content


def join_deltas(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
