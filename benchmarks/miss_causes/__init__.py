"""How often the console names the true cause of a miss, on traffic whose causes are constructed."""
