"""What torch's ops cost a device, in time and in memory."""
