"""What every layer uses: errors, private torch names, the one comparison rule and the one timer."""
