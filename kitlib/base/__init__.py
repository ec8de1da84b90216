"""What every part uses: errors, checked settings, and parallel work."""
