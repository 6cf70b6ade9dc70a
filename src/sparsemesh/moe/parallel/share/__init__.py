"""What one rank computes on the tokens that it receives, wave by wave. Both transports use it."""
