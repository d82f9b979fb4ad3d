"""Call a user's forecast function: in Nixtla's layout, or in another interpreter."""
