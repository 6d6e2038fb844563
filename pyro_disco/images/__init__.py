"""Images and their labels as users have them. Nothing here knows of trees."""
