"""Pattern trees and the backtracking matcher."""
