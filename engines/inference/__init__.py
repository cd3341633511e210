"""The generators: SGLang and vLLM servers, their replicas, and the router in front of them."""
