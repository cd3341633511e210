"""The stages of `reprise rehearse`: two that it adds, and its own forms of train, convert and promote."""
