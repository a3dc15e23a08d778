"""What it takes to read rows and ask for them, for `llmbus batch` and the gateway alike."""
