"""Single sign-on by OpenID Connect: the provider says who someone is, and their groups."""
