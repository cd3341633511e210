"""The chat APIs of OpenAI and Anthropic, as `reprise serve` and the endpoint for agents speak them."""
