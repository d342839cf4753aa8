export type { Authorize } from "./auth/auth-strategy.ts";
export {
  type Dashboard,
  type DashboardOptions,
  dashboard,
  type ServedDashboard,
  type ServeOptions,
  serveDashboard,
} from "./dashboard.ts";
