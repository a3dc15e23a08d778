"""What every model runner shares: the step loop, sampling, devices and memory."""
