"""SGLang's external model package. With one, it imports its own two hundred models only if that lacks the model."""
