"""Growing a field's trees and fitting its tables. Only ``fit`` imports this."""
