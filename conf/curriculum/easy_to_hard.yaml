# Constant weights, with the rows of each epoch sorted by a field.
order_by: difficulty
