"""What two or more commands use: options, clients, and ways to print. Nothing here is a command."""
