# The defaults of every setting are this recipe, so it changes none.
{}
