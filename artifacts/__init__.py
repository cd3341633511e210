"""What is stored: recipes, data, stage outputs and their record in MLflow."""
