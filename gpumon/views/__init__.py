"""What a run says, for every face to lay out. It imports no toolkit."""
