"""What every other folder uses: messages, checks of arguments, options, and the declaration of stored fields."""
