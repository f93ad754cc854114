"""What every operator runs on: backend choice, device profiles, the launcher and the plan cache."""
