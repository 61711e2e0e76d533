"""What a region computes and how, as typed data. Nothing here decides anything, or knows any C."""
